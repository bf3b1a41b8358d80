"""The figures of `imago evaluate`: over all, beside real images, and for each class."""

import csv
import hashlib
import json
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.data.classes import class_sizes, members, places_in_class, relabelled
from trainer.data.pictures import save_picture
from trainer.errors import UserError
from trainer.evaluation.copies import Copies, CopySearch
from trainer.evaluation.features import FeatureNetwork
from trainer.evaluation.fidelity import input_levels
from trainer.evaluation.kid import Kid
from trainer.evaluation.measuring import Measured, cached_features, chunk_size, measure
from trainer.evaluation.remarks import remarks_on
from trainer.evaluation.report import write_report
from trainer.evaluation.scoring import FEWEST_IMAGES, MOST_KEPT, Features, Moments, figures, overlap
from trainer.files import replacing
from trainer.ranks import Ranks
from trainer.run.candidates import Candidates, class_minimum
from trainer.run.reference import Request, copy_search
from trainer.storage.copy_history import copying_classes
from trainer.text import cause, spreadsheet_text

FEWEST_IN_CLASS = 8
Result = dict[str, Any]


@dataclass(frozen=True)
class Evaluation:
    candidates: Candidates
    result: Result
    kid: Kid | None
    search: CopySearch | None
    copies: Copies | None
    likeliest: Copies | None

    def save_neighbours(self, path: Path) -> None:
        assert self.search and self.likeliest
        save_picture(self.search.picture(self.likeliest, self.candidates.classes), path)

    def save_list(self, path: Path) -> None:
        """Each sample's nearest training file and score, the likeliest copies first."""
        assert self.search and self.copies
        copies, names = self.copies, [*self.candidates.classes, ""]
        rows, is_copy, images = self.search.nearest_rows(copies), copies.is_copy, self.candidates.originals.images
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8", errors="replace") as file:
            table = csv.writer(file)
            table.writerow(["sample", "label", "nearest_file", "score", "is_copy"])
            for index in np.argsort(copies.scores, kind="stable").tolist():
                texts = self.candidates.name(index), names[copies.labels[index]], images.name(rows[index])
                score = "" if np.isnan(copies.scores[index]) else f"{copies.scores[index]:.3f}"
                table.writerow([*map(spreadsheet_text, texts), score, str(is_copy[index]).lower()])

    def keep_with_run(self) -> None:
        """A run that may not be written to is scored all the same."""
        model, reference = self.candidates.model, self.candidates.reference
        if not (model and model.run):
            return
        how = [self.result.get(name) for name in ("features", "count", "reference_count", "seed", "sampling")]
        content = (
            json.dumps([*how, list(self.result["by_class"])]).encode()
            + reference.images.looks[reference.rows].tobytes()
        )
        score = {name: value for name, value in self.result.items() if name not in ("source", "neighbours")}
        with suppress(OSError):
            model.run.add_score(score | {"method": hashlib.sha256(content).hexdigest()[:16]})
            write_report(model.run, model.run.metrics())


def read_moments(path: Path, network: FeatureNetwork | None) -> Moments:
    """A reference batch of guided-diffusion, or EDM's statistics."""
    if not network or network.distance != "FID":
        raise UserError("--statistics holds Inception's features, so it needs --features inception")
    try:
        with np.load(path, allow_pickle=False) as arrays:
            moments = {name: arrays[name].astype(np.float64) for name in ("mu", "sigma")}
    except (OSError, KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"--statistics takes an .npz with the arrays mu and sigma; {path}: {cause(error)}") from None
    if (moments["mu"].shape, moments["sigma"].shape) != ((2048,), (2048, 2048)):
        raise UserError(f"mu and sigma in {path} are not those of Inception's 2,048 features")
    return moments


def evaluate(
    ranks: Ranks,
    candidates: Candidates,
    request: Request,
    network: FeatureNetwork | None,
    device: torch.device,
    moments: Moments | None = None,
) -> Evaluation | None:
    """All ranks call it, and the main one gets the result."""
    reference, count, labels = candidates.reference, candidates.count, candidates.labels
    if network and min(count, len(reference)) < FEWEST_IMAGES:
        raise UserError(f"scoring needs at least {FEWEST_IMAGES} different images on each side")
    asked = len(reference) if request.reference == "all" else request.reference or count
    real_count, half = min(len(reference), max(asked, FEWEST_IMAGES)), min(count, len(reference) // 2, MOST_KEPT // 2)
    searching = copy_search(candidates.originals, candidates.classes, device)
    model = candidates.pipeline
    truths = model.steering.cases if model and model.config.condition.takes_image else None
    search = searching if not truths and searching.can_judge else None
    size = chunk_size(candidates.originals.images.pixels[0].nbytes, search, candidates.batch)

    # A class is scored on as many of its samples and real images as it has of both, up to its minimum.
    real_labels = relabelled(reference.labels, reference.classes, candidates.classes)
    real_sizes = class_sizes(real_labels, len(candidates.classes))
    quotas = np.append(real_sizes.clip(max=class_minimum(request, int(np.count_nonzero(real_sizes)))), 0)
    quotas[quotas < FEWEST_IN_CLASS] = 0
    is_embedded = places_in_class(labels)[count:] < quotas[labels[count:]]
    ours = measure(ranks, candidates.draw, np.arange(count), labels, network, search, size, truths=truths)
    bicubic = None
    if model and truths and model.config.condition.upscale:
        enlarge = partial(input_levels, model, is_smooth=True)
        bicubic = measure(ranks, enlarge, np.arange(count), labels, network, None, size, truths=truths)
    more = measure(
        ranks, candidates.draw, np.arange(count, len(labels)), labels[count:], network, search, size, is_embedded
    )
    result, kid = candidates.description | {"count": count}, None
    by_class: dict[int, Result] = {}
    if network:
        first = max(real_count, 2 * half)
        real = cached_features(ranks, network, reference.images, reference.rows[:first])
        is_added = (places_in_class(real_labels) < quotas[real_labels]) & (np.arange(len(reference)) >= len(real.kept))
        added = cached_features(ranks, network, reference.images, reference.rows[is_added])
    if not ranks.is_main:
        return None
    if network:
        kid = Kid.of(ours.features.kept, (against := real.part(0, real_count)).kept)
        result |= {"features": network.name, "distance": network.distance, "reference": reference.title}
        result |= figures(ours.features, against, kid, moments) | beside_real(ours.features, real, real_count, half)
        result["has_given_statistics"] = moments is not None
        if bicubic:
            result["bicubic"] = figures(bicubic.features, against) | mean_fidelity(bicubic)
        samples = labelled([(ours.features, labels), (more.features, labels[count:][is_embedded])])
        by_class = class_figures(samples, labelled([(real, real_labels), (added, real_labels[is_added])]))
    if truths:
        result |= mean_fidelity(ours) | {"pairs": min(count, len(truths)), "is_held_out": request.data is None}
    copies, likeliest, copying = copy_figures(search, ours, more, by_class, candidates.classes)
    result |= copying | {"by_class": {candidates.classes[label]: by_class[label] for label in sorted(by_class)}}
    return Evaluation(candidates, result | {"remarks": remarks_on(result)}, kid, search, copies, likeliest)


def mean_fidelity(measured: Measured) -> Result:
    return dict(zip(("psnr", "ssim"), np.concatenate(measured.fidelity).mean(axis=0).tolist(), strict=True))


def beside_real(ours: Features, real: Features, real_count: int, half: int) -> Result:
    """The FD falls as the count rises, so the real-against-real figures come with ours at exactly their count."""
    if half < FEWEST_IMAGES:
        return {"real": None}
    found = {"real": figures(real.part(half, 2 * half), against := real.part(0, half))}
    if (ours.count, real_count) != (half, half):
        found["at_real_count"] = figures(ours.part(0, half), against)
    return found


def labelled(parts: list[tuple[Features, np.ndarray]]) -> dict[int, Tensor]:
    """The features that were kept, by label."""
    features = torch.cat([each.kept for each, _ in parts])
    groups = members(np.concatenate([labels[: len(each.kept)] for each, labels in parts]))
    return {label: features[group] for label, group in groups.items() if label >= 0}


def class_figures(samples: dict[int, Tensor], real: dict[int, Tensor]) -> dict[int, Result]:
    found: dict[int, Result] = {}
    for label in samples.keys() & real.keys():
        if min(len(samples[label]), len(real[label])) >= FEWEST_IN_CLASS:
            kid, counts = Kid.of(samples[label], real[label]), (len(samples[label]), len(real[label]))
            found[label] = {"count": counts[0], "reference_count": counts[1], "kid": kid.value, "kid_error": kid.error}
            found[label] |= overlap(samples[label], real[label])
    return found


def copy_figures(
    search: CopySearch | None, ours: Measured, more: Measured, by_class: dict[int, Result], classes: tuple[str, ...]
) -> tuple[Copies | None, Copies | None, Result]:
    """All that the search found, the likeliest copies, and the overall figures. Each class's join `by_class`."""
    if search is None:
        return None, None, {"copy_rate": None, "copying_classes": []}
    copies, likeliest = Copies.joined(ours.copies + more.copies), Copies.joined(ours.likeliest + more.likeliest)
    tallies = {label: tally for label, tally in search.tallies(copies)[1].items() if label >= 0}
    for label, tally in tallies.items():
        by_class[label] = by_class.get(label, {}) | tally.figures()
    copying = copying_classes({classes[label]: tally for label, tally in tallies.items()})
    overall = search.tallies(Copies.joined(ours.copies))[0].figures()
    return copies, likeliest, overall | {"copying_classes": list(copying)}
