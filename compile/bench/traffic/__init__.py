"""The load mode: open-loop arrivals at stated rates, against one server."""
