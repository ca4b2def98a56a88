"""Checks and measures recovery on a GPU machine without a network. See docs/gpu-kit.md.

`start` makes an environment and runs `__main__` in it. That takes the list in `checks`, gives each
to `running`, and writes the `report`. Nothing outside the kit imports it.
"""
