"""Exit with status 0 if the server in this container is ready."""

import os
import sys
from http.client import HTTPConnection

connection = HTTPConnection("127.0.0.1", int(os.environ["TILESEEK_PORT"]), timeout=8)
try:
    connection.request("GET", "/readyz")
    response = connection.getresponse()
except OSError as error:
    sys.exit(str(error))
sys.exit(0 if response.status == 200 else response.read().decode())
