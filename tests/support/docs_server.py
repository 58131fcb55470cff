"""A small MCP server for a role's `mcp:` block."""

import os

from mcp.server import MCPServer

server = MCPServer("docs", log_level="CRITICAL")


@server.tool()
def lookup(word: str, times: int = 1) -> str:
    """Look a word up."""
    return f"{word} is defined. " * times


@server.tool(name="who.am.i")
def who() -> str:
    return f"{os.getpid()} {os.environ.get('GIVEN')} {os.environ.get('OPENAI_API_KEY')}"


@server.tool()
def crash() -> str:
    os._exit(1)


if __name__ == "__main__":
    server.run()
