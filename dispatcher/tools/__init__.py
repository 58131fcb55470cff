"""The tools through which a model hands out work. Each is defined once, for agents and for MCP hosts."""
