"""Git repositories of toy projects, and a server on loopback that asks for a login."""

import base64
import contextlib
import functools
import http.server
import subprocess
import threading

from support import toy_source, write_files

USER, PASSWORD = "ada", "s3cret/horse"
LOGIN = "ada:s3cret%2Fhorse"


def git(folder, *arguments):
    settings = ["user.name=Test", "user.email=test@example.org", "protocol.file.allow=always"]
    command = ["git", "-C", folder, *(word for s in settings for word in ("-c", s)), *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit(folder, files=None, tag=None):
    """Commits the folder with these files, and moves the tag there. Returns the commit."""
    git(write_files(folder, files or {}), "init", "--quiet", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--allow-empty", "--message=A change")
    if tag:
        git(folder, "tag", "--force", "--annotate", "--message=A release", tag)
    return git(folder, "rev-parse", "HEAD")


def with_submodule(folder, name="toy", files=None):
    """A project tagged v1.0 in `folder`/src. Its package has the submodule `folder`/vendor."""
    commit(write_files(folder / "vendor", {"__init__.py": "NUMBER = 7\n"}))
    commit(source := toy_source(folder, name, files))
    git(source, "submodule", "add", "--quiet", "../vendor", f"{name}/vendor")
    commit(source, tag="v1.0")
    return source


@contextlib.contextmanager
def served(folder, *, login=True):
    """Yields the host and port of a server of the folder's files."""
    expected = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if not login or self.headers["Authorization"] == expected:
                return super().do_GET()
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="lab"')
            self.send_header("Content-Length", "0")
            return self.end_headers()

        def log_message(self, *_):
            pass

    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()
