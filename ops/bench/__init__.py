"""The benchmark: `ops/dev bench`. docs/performance.md has the method and the figures."""
