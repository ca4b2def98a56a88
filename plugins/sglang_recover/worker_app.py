"""The application that each of several tokenizer workers imports.

SGLang would load its plugins there only when it is too late to add middleware.
"""

import os

from sglang.srt.plugins import load_plugins
from uvicorn.importer import import_from_string

from llm_recover.engine.server import several
from sglang_recover import flags, hooks
from sglang_recover.server import frontend

several.join()
app = import_from_string(os.environ[flags.USERS_APP_VARIABLE])
load_plugins()
hooks.place_in_api_server()
frontend.add_middleware(app)
