"""What every rank does with a training command: join the others, claim a folder, build the run, and train or try it."""

from contextlib import ExitStack

from trainer.build.dry_run import dry_run
from trainer.build.request import is_trial, settled_config
from trainer.build.run import build_run
from trainer.build.self_test import self_test
from trainer.build.session import Session
from trainer.build.state import build_accelerator
from trainer.build.trial import Trial, scratch_folder
from trainer.claim import Claim
from trainer.config.flags import Options
from trainer.config.run import Config
from trainer.hardware import memory_advice
from trainer.ranks import Ranks
from trainer.storage.run_folder import RunFolder


def launch(config: Config, given: Options, folder: RunFolder) -> None:
    accelerator, precision = build_accelerator(config, is_precision_given="precision" in given)
    ranks, trial = Ranks(), is_trial(config)
    with ExitStack() as stack:
        workplace = ranks.from_main(lambda: stack.enter_context(scratch_folder(folder))) if trial else folder
        claim = Claim(workplace.path)
        ranks.from_main(lambda: stack.enter_context(claim) and None)
        # Read again: until the claim was ours, another job could still change the folder.
        config, is_new = ranks.from_main(lambda: settled_config(given, folder))
        config = config.updated({"precision": precision})
        with memory_advice("building the model. Lower --model.widths or --size."):
            run = build_run(config, given, is_new, workplace, accelerator, ranks, folder if trial else None)
        if not trial:
            Session(run, ranks, claim).train()
        else:
            with run.memory_advice():
                findings = (dry_run if config.dry_run else self_test)(Trial(run, ranks, claim))
            if ranks.is_main:
                print("\n".join(f"{title:10} {finding}" for title, finding in findings.items()))
    ranks.disband()
