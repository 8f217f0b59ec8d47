"""Coding agents, set up as in docs/clients.md, with their telemetry and updates off."""

import json
from dataclasses import dataclass
from pathlib import Path

from tests.clients.programs import from_npm, run

MODEL = "deepseek-v4-flash"
CONTEXT = 131072
KEY = "a-key-for-tests"
COMMAND = "echo pong"
GREETING = "Say hello politely."

CODEX_CONFIG = """
model = "{model}"
model_provider = "ktlite"
model_catalog_json = "ktlite.json"
model_context_window = {context}
sandbox_mode = "workspace-write"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.plugins = false
features.apps = false

[model_providers.ktlite]
name = "ktlite"
base_url = "{url}/v1"
wire_api = "responses"
env_key = "KTLITE_API_KEY"
"""


@dataclass
class Call:
    tool: str
    arguments: dict[str, str]
    result: str  # what the model is then shown, in part


@dataclass
class Agent:
    """`calls` are the harmless ones that the model makes, one in each turn."""

    url: str
    folder: Path
    may_fail: bool = False

    def run(self, command, environment):
        return run(command, self.folder, environment, may_fail=self.may_fail)


class ClaudeCode(Agent):
    calls = (
        Call("Bash", {"description": "Answer the ping", "command": COMMAND}, "pong"),
        Call("ToolSearch", {"query": "select:NotebookEdit"}, "notebook_path"),  # loads a deferred tool's schema
        Call("Skill", {"skill": "greet"}, GREETING),  # which comes as text beside the result
    )

    def say(self, words, resume):
        program = from_npm("@anthropic-ai/claude-code", "2.1.358", "@anthropic-ai/claude-code-linux-x64/claude")
        skill = self.folder / "scratch/.claude/skills/greet/SKILL.md"
        skill.parent.mkdir(parents=True, exist_ok=True)
        skill.write_text(f"---\nname: greet\ndescription: Greets\n---\n{GREETING}")
        quiet = "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC DISABLE_TELEMETRY DISABLE_ERROR_REPORTING DISABLE_AUTOUPDATER"
        environment = {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_AUTH_TOKEN": KEY,
            "ANTHROPIC_MODEL": MODEL,
            "ANTHROPIC_DEFAULT_HAIKU_MODEL": MODEL,
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
            **dict.fromkeys(quiet.split(), "1"),
        }
        options = ["--allowedTools", f"Bash({COMMAND})", "--output-format", "json", *["--continue"] * resume]
        return self.run([program, "--print", words, *options], environment)


class Codex(Agent):
    calls = (
        Call("exec_command", {"cmd": COMMAND}, "Output:\npong"),
        Call("apply_patch", {"input": "*** Begin Patch\n*** Add File: a.txt\n+é\n*** End Patch\n"}, "A a.txt"),
        Call("tool_search", {"query": "get goal"}, "goals__get_goal"),
        Call("goals__get_goal", {}, '"goal":null'),
    )

    def say(self, words, resume):
        executable = "@openai/codex-linux-x64/vendor/x86_64-unknown-linux-musl/bin/codex"
        program = from_npm("@openai/codex", "0.177.3", executable)
        settings = self.folder / "codex"
        settings.mkdir(exist_ok=True)
        environment = {"CODEX_HOME": str(settings), "KTLITE_API_KEY": KEY}
        if not resume:
            bundled = json.loads(run([program, "debug", "models", "--bundled"], self.folder, environment))
            changes = {"slug": MODEL, "upgrade": None, "max_context_window": None}
            models = [model | changes for model in bundled["models"] if model["slug"] == "gpt-5.5"]
            (settings / "ktlite.json").write_text(json.dumps({"models": models}))
            (settings / "config.toml").write_text(CODEX_CONFIG.format(model=MODEL, context=CONTEXT, url=self.url))
        command = [program, "exec", "--skip-git-repo-check", "--json", *["resume", "--last"] * resume, words]
        return self.run(command, environment)


class Opencode(Agent):
    calls = (Call("bash", {"description": "Answer the ping", "command": COMMAND}, "pong"),)

    def say(self, words, resume):
        program = from_npm("opencode-ai", "1.19.5", "opencode-linux-x64/bin/opencode")
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{self.url}/v1", "apiKey": "{env:KTLITE_API_KEY}"},
            "models": {
                MODEL: {"limit": {"context": CONTEXT, "output": 32000}, "modalities": {"input": ["text", "image"]}}
            },
        }
        config = {"share": "disabled", "autoupdate": False, "enabled_providers": ["ktlite"], "model": f"ktlite/{MODEL}"}
        off = "AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"
        environment = {
            "OPENCODE_CONFIG_CONTENT": json.dumps(config | {"provider": {"ktlite": provider}}),
            "KTLITE_API_KEY": KEY,
            "OPENCODE_PURE": "1",
            "npm_config_offline": "true",
            **{f"OPENCODE_DISABLE_{feature}": "1" for feature in off},
        }
        return self.run([program, "run", "--format", "json", *["--continue"] * resume, words], environment)


AGENTS = ClaudeCode, Codex, Opencode
