"""`tensorgraft cache`."""

from typing import Annotated

import typer

from tensorgraft.summary import printable, table


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete its entries, and nothing else.")] = False,
) -> None:
    """Show or clear the cache of compiled kernels and timings."""
    from tensorgraft.backends.cuda import cache

    entries = cache.entries()
    megabytes = sum(entry.size for entry in entries) / 1e6
    held = f"{len(entries):,} {'entry' if len(entries) == 1 else 'entries'}, {megabytes:,.1f} MB"
    if clear:
        cache.delete(entries)
        print(printable(f"Deleted {held}, from {cache.folder()}."))
    else:
        limit = f"{cache.most_bytes() / 1e6:,.0f} MB"
        print(table([("Folder", cache.folder()), ("Holds", held), ("Limit", limit)]))
