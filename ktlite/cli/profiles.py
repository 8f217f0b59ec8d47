from pathlib import Path

from ktlite.llm.remote import Remote, names_a_server
from ktlite.profile.files import read_profile
from ktlite.profile.format import Profile, decode


def load_profile(source: str) -> Profile:
    """From a file, or from a server's URL or that of its dashboard."""
    if not names_a_server(source):
        return read_profile(Path(source))
    server = Remote(source.rstrip("/").removesuffix("/dashboard").removesuffix("/profile"))
    return decode(server.get("/profile"), f"{server.url}/profile")
