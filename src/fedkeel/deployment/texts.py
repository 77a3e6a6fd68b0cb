"""The files that `fedkeel deploy write` fills in."""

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
    # fedkeel deploy serve keeps this in logs/access.log, without the polls and heartbeats that succeed.
    map "$status $uri" $is_notable {{
        "200 /v1/fleet/pull-messages" 0;
        "200 /v1/fleet/send-node-heartbeat" 0;
        default 1;
    }}
    log_format sites '$remote_addr "$request" $status $request_length $bytes_sent';
    access_log /dev/stdout sites if=$is_notable;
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
Keep this folder to yourself: server.key and signing.key are your secrets.

1. Send each site its folder. It sends back a file NAME.pub. Put those in keys/. Then telephone each site, and compare
   what this prints for you and for them:

       fedkeel deploy fingerprint .
{roster}
2. In this folder, start the service that sites connect to, and leave it running:

       fedkeel deploy serve .

   To leave that to systemd, `fedkeel deploy unit .` prints a unit. The logs are in logs/.

3. Train. After a stop or a crash, add --resume.

       fedkeel run experiment.toml --out runs/first

Anyone with an account on this machine can have Flower run code here as you. Use a machine of your own.
The certificate lasts until {expiry}. fedkeel's docs/deployment.md says how to renew it.
"""

SEND_THE_ROSTER = """
   Secure aggregation needs every site to hold the roster. When all keys are in keys/, send each site a copy of that
   folder. The sites then compare the roster's fingerprint with each other, not through you.
"""

GET_THE_ROSTER = """
   Secure aggregation needs the roster, which is every site's NAME.pub. The coordinator sends it as a folder keys/. Put
   that in this folder, and print the fingerprints again. Compare the roster's with THE OTHER SITES, and check that it
   names just the sites that you expect: a coordinator who put in keys of its own could read your updates.
"""

SITE = """\
You are the site {name}. You need fedkeel {version} with its extra `flower`, and a way out to {coordinator}.
No port has to be open to you.

1. In this folder, make your key. Send the coordinator {name}.pub, and keep site.key to yourself.

       fedkeel deploy key .

   Telephone the coordinator, and compare what this prints for you and for them:

       fedkeel deploy fingerprint .
{roster}
2. Join with your own files, and leave it running. After a stop or a crash, run the same again.

       fedkeel deploy site .{data}

   To leave that to systemd, `fedkeel deploy unit .{data}` prints a unit. The log is in logs/.

Your state and your copy of each final model are kept in runs/. Keep a run's folder while it lasts, and
{kept_for_good}.

Your rows stay here. What leaves are the names of your columns and labels, counts and moments, model updates and
scores: give DATA-PROTECTION.md to your data-protection officer. Your own policy, such as min_rows, is in site.toml.
These show what would leave, without sending it, and what has left:

    fedkeel deploy dry-run .{data}
    fedkeel deploy audit .

Read experiment.toml and any files in code/ before you join: they are what you agree to, and will be executed. Apart
from them, only the fedkeel that you installed runs here. Use an account that can read nothing but this study's files.
"""
