"""A real Prometheus, which scrapes a release as its ServiceMonitor says and loads its alerts."""

import json
from contextlib import contextmanager, suppress

import httpx

from baton.up.process import Process, reserve_port
from tests.helm.helm import NAMESPACE, selects, tool
from tests.helm.pods import HTTP
from tests.support.cluster import wait_until


class Prometheus:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}"

    def ask(self, route, **query):
        url = f"{self._url}/api/v1/{route}"
        response = HTTP.get(url, params=query)
        assert response.is_success, f"{query}: {response.text}"
        return response.json()["data"]

    def values(self, query):
        return [float(each["value"][1]) for each in self.ask("query", query=query)["result"]]

    def alerts(self):
        """Those whose condition holds, whether or not it has for long enough."""
        return {alert["labels"]["alertname"] for alert in self.ask("alerts")["alerts"]}

    def started(self):
        with suppress(httpx.TransportError):
            return HTTP.get(f"{self._url}/-/ready").is_success


@contextmanager
def running_prometheus(release, folder):
    monitor = release.manifest.one("ServiceMonitor")["spec"]
    names = {endpoint["port"] for endpoint in monitor["endpoints"]}
    [(path, interval)] = {(each["path"], each["interval"]) for each in monitor["endpoints"]}
    targets = []
    for name, service in release.manifest.all("Service").items():
        labels = service["metadata"]["labels"]
        ports = [p["targetPort"] for p in service["spec"]["ports"] if p["name"] in names]
        for pod in release.behind(service) if selects(monitor["selector"], labels) else []:
            # The labels that the Prometheus operator gives every target.
            added = {"job": labels[monitor["jobLabel"]], "namespace": NAMESPACE, "service": name}
            addresses = [f"{pod.host}:{pod.ports[port]}" for port in ports]
            targets.append({"targets": addresses, "labels": added | {"pod": pod.host}})
    job = {"job_name": "baton", "metrics_path": path, "static_configs": targets}
    config = {
        "global": {"scrape_interval": interval, "evaluation_interval": "1s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [job],
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    (folder / "rules.yaml").write_text(json.dumps(release.manifest.one("PrometheusRule")["spec"]))

    with reserve_port() as reserved:
        port, log = reserved.getsockname()[1], []
        command = [
            tool("prometheus"),
            f"--config.file={folder}/config.yaml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address=127.0.0.1:{port}",
        ]
        process, server = Process(command, {}, log.append), Prometheus(port)
        try:
            wait_until(
                lambda: process.exit_code() is not None or server.started(), "Prometheus", 120
            )
            assert process.exit_code() is None, "\n".join(log)
            yield server
        finally:
            process.kill()
