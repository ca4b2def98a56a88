"""What runs in SGLang's HTTP server.

`frontend.SglangEngine` is what the agent drives, with `lora.SglangAdapterHost` for adapters.
`resume` resumes requests, with `prompts`, `streamed`, `outputs` and `unstreamed`. `responses`
shares the stored responses, `sessions` follows open sessions, and `inputs` puts pinned copies in
place of the files that the command names.
"""
