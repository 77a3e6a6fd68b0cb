"""The files that `fedkeel deploy write` fills in."""

APP = """\
[project]
name = "fedkeel-relay"
version = "1.0.0"
description = "Carries fedkeel's requests to the sites and their answers back"
dependencies = []

[tool.flwr.app]
publisher = "fedkeel"

[tool.flwr.app.components]
serverapp = "fedkeel.deployment.server_app:app"
clientapp = "fedkeel.deployment.client_app:app"

[tool.flwr.app.config]
socket = ""
"""

PROXY = """\
# Flower serves all its APIs on one port, and its control API has no login. So Flower listens on loopback,
# and this lets through only what sites need.
daemon off;
pid nginx.pid;
error_log stderr;

events {{
    worker_connections 8192;
}}

http {{
    access_log off;
    server_tokens off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;

    upstream superlink {{
        server 127.0.0.1:{link_port};
        keepalive 32;
        # Less than Flower's own limit, so that no request is sent on a connection that it is closing.
        keepalive_timeout 3s;
    }}

    server {{
        listen {listen} ssl;
        ssl_certificate server.crt;
        ssl_certificate_key server.key;
        ssl_protocols TLSv1.2 TLSv1.3;
        # Flower sends a model in pieces of 5 MB.
        client_max_body_size 16m;

        location /v1/fleet/ {{
            # With a path here, nginx passes on the one that it matched, and not one with .. in it.
            proxy_pass https://superlink/v1/fleet/;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_request_buffering off;
            proxy_buffering off;
        }}

        location / {{
            return 404;
        }}
    }}
}}
"""

COORDINATOR = """\
You coordinate these sites: {sites}.
You need fedkeel {version} with its extra `flower`, nginx, and port {port} of {host} open to the sites.
Keep this folder to yourself: server.key is your secret.

1. Send each site its folder. It sends back a file NAME.pub. Put those in keys/.

2. In this folder, start the service that sites connect to, and leave it running:

       fedkeel deploy serve .

3. Train. After a stop or a crash, add --resume.

       fedkeel run experiment.toml --out runs/first

Anyone with an account on this machine can have every site run code. Use a machine of your own.
"""

SITE = """\
You are the site {name}. You need fedkeel {version} with its extra `flower`, and a way out to {coordinator}.
No port has to be open to you.

1. In this folder, make your key. Send the coordinator {name}.pub, and keep site.key to yourself.

       fedkeel deploy key .

2. Join with your own files, and leave it running. After a stop or a crash, run the same again.

       fedkeel deploy site .{data}

Your state and your copy of each final model are kept in runs/. Keep a run's folder while it lasts, and
{kept_for_good}.

Your rows stay here. What leaves are the names of your columns and labels, counts and moments, model updates and
scores: fedkeel's docs/deployment.md has the full list. Your own limits, such as min_rows, are in site.toml.

Read experiment.toml and any files in code/ before you join: they are what you agree to, and will be executed. Flower
also lets the coordinator run other code on this machine, so join only one that you trust, from an account that can
read nothing but the files for this study.
"""
