from llm_recover.cli.main import app

app(prog_name="llm-recover")
