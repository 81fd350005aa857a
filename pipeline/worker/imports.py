"""What a job's workers import. The driver asks before it imports much itself, so that they can begin at once."""

from ..config.job import Job


def worker_modules(job: Job) -> list[str]:
    backend = "loading" if job.backend.is_server else "native"
    return [
        "pipeline.worker.worker",
        f"pipeline.backends.{backend}",
        "transformers.models.auto.modeling_auto",
        "transformers.models.auto.tokenization_auto",
    ]
