from gms_server.cli import app

app(prog_name="gms-server")
