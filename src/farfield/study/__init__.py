"""From a request to its settings and trials; running, recording and comparing those."""
