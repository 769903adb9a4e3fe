"""A real nginx in front of a gateway, set up as most guides have it."""

import grp
import os
from contextlib import contextmanager

from tests.support.buckets import is_listening
from tests.support.programs import find_program, free_port, spawn, wait_until

# A `proxy_pass` that ends in a slash makes nginx decode the path, merge its slashes and resolve its dots.
_CONFIG = """
daemon off;
master_process off;
{user}
pid "{folder}/nginx.pid";
events {{}}
http {{
  access_log off;
  {temporary}
  server {{
    listen 127.0.0.1:{port};
    location {prefix}/ {{
      proxy_pass {gateway}/;
      {directives}
    }}
  }}
}}
"""


@contextmanager
def nginx(folder, gateway, prefix="", directives=""):
    """Yields the gateway's address through the proxy."""
    port, config, log = free_port(), folder / "nginx.conf", folder / "nginx.log"
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    temporary = " ".join(f'{kind}_temp_path "{folder / kind}";' for kind in kinds)
    places = {"folder": folder, "temporary": temporary, "port": port, "prefix": prefix, "gateway": gateway}
    # As root, nginx looks up the group `nobody`, which Debian lacks.
    user = f"user root {grp.getgrgid(0).gr_name};" if os.geteuid() == 0 else ""
    config.write_text(_CONFIG.format(user=user, directives=directives, **places))
    process = spawn([find_program("nginx"), "-e", "stderr", "-c", config], log)
    try:
        wait_until(lambda: process.poll() is not None or is_listening(port), "nginx to start")
        assert process.poll() is None, log.read_text()
        yield f"http://127.0.0.1:{port}{prefix}"
    finally:
        process.kill()
        process.wait()
