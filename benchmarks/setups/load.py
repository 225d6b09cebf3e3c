"""Sends requests to `server.py`, and prints the 90th percentile of their latency. Usage: load.py PORT"""

import http.client
import statistics
import sys
import time

latencies_ms = []
for _ in range(10):
    began = time.perf_counter()
    connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
    connection.request("GET", "/32")
    connection.getresponse().read()
    latencies_ms.append(1000 * (time.perf_counter() - began))
print(f"p90 latency: {statistics.quantiles(latencies_ms, n=10)[-1]:.3f} ms")
