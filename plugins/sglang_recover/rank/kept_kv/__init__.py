"""Passes a scheduler's KV cache on to the next engine.

SGLang keeps its slot numbers on the device, and the host must not wait for them. So the table has
two halves. On the device each page has a *generation*, which rises in stream order when the page is
freed, and so before any kernel can write it anew. On the host each page has a *row*, which is
sealed some steps after the page was filled. A row counts only while its page has the generation
that the row names.

The radix tree is not mirrored. A row has its page's tokens and a link to the page before, and the
next engine follows the links.

Start at `keeper`, which maps the pages that `layout` describes, and takes them over.

- Writing: the hooks in `recording` tell the `recorder`, or the `state_recorder`, what happens to
  requests. The `sealer` reads their pages from the device, and fills `rows` and `namespaces`.
- Reading: `chains` follows the links, and `adoption` fills the tree and the allocators.
- `coverage` says what cannot be kept, and `adapters` gives LoRA adapters lasting names.
"""
