"""MLflow, at the server that MLFLOW_TRACKING_URI names."""

import os
import re
from collections.abc import Sequence

from lmstream.base.errors import InputError
from lmstream.base.imports import require_extra
from lmstream.run.trackers.tracker import Row, Tracker

_ID_TAG = "lmstream.id"
_MOST_METRICS, _MOST_PARAMETERS = 1000, 100  # in one request
_STATES = {"finished": "FINISHED", "failed": "FAILED"}


class MlflowTracker(Tracker):
    """Finds its run again by a tag, and asks the server which steps it has."""

    @classmethod
    def check(cls) -> None:
        require_extra("mlflow", "mlflow", "log.to=mlflow")
        if not os.environ.get("MLFLOW_TRACKING_URI"):
            raise InputError(
                "log.to=mlflow needs the address of a server", "export MLFLOW_TRACKING_URI=http://HOST:5000"
            )

    def open(self) -> int:
        # The sender does the retrying, and reports the outage meanwhile.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        client = self._client = MlflowClient()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "lmstream"
        experiment = (
            found.experiment_id
            if (found := client.get_experiment_by_name(name))
            else client.create_experiment(name)
        )
        runs = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{self.id}'")
        run = (
            runs[0]
            if runs
            else client.create_run(experiment, tags={_ID_TAG: self.id}, run_name=self.run.path.name)
        )
        self._run_id = run.info.run_id
        client.update_run(self._run_id, status="RUNNING")
        # A parameter cannot be changed, so it keeps its first value.
        new = [Param(key, str(value)) for key, value in self.settings.items() if key not in run.data.params]
        for first in range(0, len(new), _MOST_PARAMETERS):
            client.log_batch(self._run_id, params=new[first : first + _MOST_PARAMETERS])
        return int(run.data.metrics.get("step", -1))

    def log(self, rows: Sequence[Row]) -> None:
        from mlflow.entities import Metric

        batch: list[Metric] = []
        for row in rows:  # a row stays within one request, so the server has all of a step or none of it
            figures = row.figures | {"step": row.step}
            if len(batch) + len(figures) > _MOST_METRICS:
                self._client.log_batch(self._run_id, batch)
                batch = []
            batch += [
                Metric(_key(name), value, int(1000 * row.time), row.step) for name, value in figures.items()
            ]
        self._client.log_batch(self._run_id, batch)

    def close(self, state: str) -> None:
        self._client.set_terminated(self._run_id, _STATES.get(state, "KILLED"))


def _key(name: str) -> str:
    """MLflow refuses other characters, and names that look like relative paths."""
    return "/".join(re.sub(r"[^\w -]", "_", part) or "_" for part in name.split("/"))[:250]
