"""Keeps a report's page up to date in a browser.

A browser cannot send the key when it opens a page. So a refusal is itself a page, with no figures, whose script asks
for the key and then fetches as any client does.
"""

import base64
import hashlib
from html import escape
from typing import NamedTuple, Protocol

from starlette.responses import HTMLResponse

from ktlite.server.backend import Stats
from ktlite.server.traffic import Tally

PATH = "/dashboard"

_SCRIPT = """
let shown = "", timer;

async function refresh() {
  clearTimeout(timer);
  timer = null;
  const key = sessionStorage.getItem("key");
  try {
    if (!document.hidden) {
      const response = await fetch(location.pathname, { headers: key ? { "x-api-key": key } : {} });
      if (response.status === 401) {
        sessionStorage.removeItem("key");
        if (!document.querySelector("form")) show(await response.text());
        return tell(key ? "That is not the server's key." : "");
      }
      show(await response.text());
      tell("");
    }
  } catch {
    tell("The server does not answer. Trying again…");
  }
  timer ??= setTimeout(refresh, 2000);
}

function show(html) {
  if (html === shown) return;
  const page = new DOMParser().parseFromString((shown = html), "text/html");
  const [style, main] = ["style", "main"].map((part) => page.querySelector(part));
  if (!style || !main) throw new Error("not a page of ours");
  document.title = page.title;
  document.querySelector("style").replaceWith(style);
  document.querySelector("main").replaceWith(main);
}

function tell(text) {
  Object.assign(document.querySelector("output"), { textContent: text, hidden: !text });
}

addEventListener("submit", (event) => {
  event.preventDefault();
  // A header's characters are bytes.
  sessionStorage.setItem("key", String.fromCharCode(...new TextEncoder().encode(event.target.key.value.trim())));
  refresh();
});
refresh();
"""
_ALERT = "position: fixed; top: 12px; right: 12px; padding: 8px 14px; background: #b3261e; color: #fff"
_NOTICE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,"><title>ktlite</title>
<style>:root {{ color-scheme: light dark; font: 16px system-ui, sans-serif; }}
main {{ max-width: 28em; margin: 25vh auto; padding: 1em; }}
input, button {{ padding: 0.4em 0.7em; font: inherit; }}</style>
</head><body><main><h1>ktlite</h1>{}</main></body></html>"""
_FORM = """<form><p><label for="key">This server asks for its API key. Only this tab will keep it.</label></p>
<input id="key" type="password" required autofocus> <button>Show the dashboard</button></form>"""
_DIGEST = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": f"default-src 'none'; script-src 'sha256-{_DIGEST}'; style-src 'unsafe-inline'; "
    "img-src data:; connect-src 'self'; form-action 'none'; base-uri 'none'; frame-ancestors 'none'",
}


class Load(NamedTuple):
    now: Stats
    recent: Tally
    total: Tally


class Reports(Protocol):
    """Both raise `Unavailable` until there is something to show."""

    async def page(self, load: Load) -> str:
        """A whole HTML page, with one <style> and one <main>."""

    async def profile(self) -> bytes:
        """JSON"""


def live(page: str, status: int = 200, headers: dict[str, str] | None = None) -> HTMLResponse:
    addition = f'<output hidden style="{_ALERT}"></output><script>{_SCRIPT}</script>'
    return HTMLResponse(page.replace("</body>", f"{addition}</body>"), status, _HEADERS | (headers or {}))


def asking_for_key() -> HTMLResponse:
    return live(_NOTICE.format(_FORM), 401, {"WWW-Authenticate": "Bearer"})


def waiting(reason: str) -> HTMLResponse:
    return live(_NOTICE.format(f"<p>{escape(reason)}</p>"), 503)
