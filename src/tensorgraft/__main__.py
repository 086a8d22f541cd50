from tensorgraft.cli.main import app

app(prog_name="tensorgraft")
