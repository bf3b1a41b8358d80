"""Pictures that show the user's own images leave the machine only on request."""

from trainer.storage.run_folder import RunFolder
from trainer.tracking.wandb_content import pictures_of


def test_wandb_gets_the_users_images_only_with_upload_data(trained):
    folder = RunFolder(trained)
    rows, config = folder.metrics(), folder.read_config()
    usual, asked = (
        pictures_of(rows[-1], rows, folder, config.updated({"wandb.upload_data": each})) for each in (False, True)
    )
    assert asked.keys() - usual.keys() == {"real", "neighbours", "described"}
