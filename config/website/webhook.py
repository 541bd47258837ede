"""The Website's sync webhook. Usage: webhook.py ADDRESS PORT"""

import json
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]

HTTP_PORT = 8080


def child(api_version: str, kind: str, name: str, spec: Json) -> Json:
    metadata = {"name": name}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def deployment(name: str, site: Json) -> Json:
    # The history stays outside the folder that is served.
    clone = ["git", "clone", "--depth=1", "--separate-git-dir=/site/git", "--"]
    html = {"name": "site", "mountPath": "/usr/share/nginx/html", "subPath": "html"}
    git = {
        "name": "git",
        "image": "alpine/git",
        "command": [*clone, site["gitRepo"], "/site/html"],
        "volumeMounts": [{"name": "site", "mountPath": "/site"}],
    }
    nginx = {
        "name": "nginx",
        "image": "nginxinc/nginx-unprivileged:stable-alpine",
        "ports": [{"containerPort": HTTP_PORT}],
        "readinessProbe": {"tcpSocket": {"port": HTTP_PORT}},
        "volumeMounts": [html],
    }
    pod = {
        "automountServiceAccountToken": False,
        "securityContext": {"runAsNonRoot": True, "runAsUser": 101},
        "initContainers": [git],
        "containers": [nginx],
        "volumes": [{"name": "site", "emptyDir": {}}],
    }
    spec = {
        "replicas": site["replicas"],
        "selector": {"matchLabels": {"website": name}},
        "template": {"metadata": {"labels": {"website": name}}, "spec": pod},
    }
    return child("apps/v1", "Deployment", name, spec)


def service(name: str, site: Json) -> Json:
    spec = {
        "type": "LoadBalancer",
        "loadBalancerClass": "doorman",
        "selector": {"website": name},
        "ports": [{"name": "http", "port": site["port"], "targetPort": HTTP_PORT}],
    }
    return child("v1", "Service", name, spec)


def ingress(name: str, site: Json) -> Json:
    """With no class, it goes to the cluster's default ingress controller."""
    backend = {"service": {"name": name, "port": {"name": "http"}}}
    paths = [{"path": "/", "pathType": "Prefix", "backend": backend}]
    spec = {"rules": [{"host": site["host"], "http": {"paths": paths}}]}
    return child("networking.k8s.io/v1", "Ingress", name, spec)


def status(name: str, site: Json, observed: Json) -> Json:
    def of(kind: str) -> Any:
        return observed[kind].get(name, {}).get("status", {})

    result = {"readyReplicas": of("Deployment.apps/v1").get("readyReplicas", 0)}
    if entrances := of("Service.v1").get("loadBalancer", {}).get("ingress"):
        ip = entrances[0]["ip"]
        host = f"[{ip}]" if ":" in ip else ip
        result["url"] = f"http://{host}:{site['port']}/"
    return result


def sync(request: Json) -> Json:
    name, site = request["parent"]["metadata"]["name"], request["parent"]["spec"]
    children = [deployment(name, site), service(name, site)]
    if site.get("host"):
        children.append(ingress(name, site))
    return {"children": children, "status": status(name, site, request["children"])}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            answer = json.dumps(sync(request)).encode()
        except (KeyError, TypeError, ValueError):
            self.send_error(HTTPStatus.BAD_REQUEST, "Not a Website's sync request")
            return
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)


if __name__ == "__main__":
    ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Handler).serve_forever()
