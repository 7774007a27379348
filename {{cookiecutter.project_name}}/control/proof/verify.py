"""Do several workers train what one would?"""

from control.proof import checks
from control.proof.trial import Trial

NOT_COMPARED = (
    "The model uses batch statistics or random numbers, which differ with the number of workers. "
    "So its weights are not compared across worker counts."
)


def verify(trial: Trial, workers: int) -> None:
    one = trial.reference(trial.variant("one", 1))
    run = trial.start(trial.variant("many", workers))
    many = trial.evidence(run, f"training on {workers} workers")
    if not many.audits:
        return
    scaled = "Likely cause: it is scaled by the number of workers, while the batch stays the same."
    trial.results |= {
        "equal weights on all ranks": checks.equal_across_ranks(many),
        "each sample once in each epoch": checks.each_sample_once(many),
        "the same samples and crops as one worker": checks.same_inputs(many, one),
        "the same learning rates as one worker": checks.same_learning_rates(many, one, scaled),
    }
    if many.validation:
        trial.results["validation counts each sample once"] = checks.validation_once(many)
    if not one.depends_on_workers:
        finding = checks.close_results(many, one) or checks.same_scores(many, one)
        trial.results["the same result as one worker"] = finding
        return
    trial.notes.append(NOT_COMPARED)
    repeatable = "random numbers" not in one.depends_on_workers
    if repeatable and many.validation and many.record["status"] == "completed":
        saved = str(next(run.model.glob("model.*")))
        scored = trial.reference(trial.variant("scored", 1, "--evaluate", "--weights", saved))
        trial.results["one worker scores the saved model alike"] = checks.same_scores(many, scored)
