"""The API against its own OpenAPI document, on requests that schemathesis generates."""

import subprocess
import sys


def test_responses_match_the_openapi_document(start_server, index, tmp_path):
    client, tile_id = start_server(api_key="sesame"), index.search_text("a road")[0].id
    (tmp_path / "schemathesis.toml").write_text(f'[parameters]\n"path.id" = "{tile_id}"\n')
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{client.url}/openapi.json"]
    options = "--phases examples,coverage,fuzzing --max-examples 15 --seed 1 --suppress-health-check all"
    # The schema cannot express valid dates, geometries or images, so a conforming request may be rejected.
    options += " --exclude-checks positive_data_acceptance --request-timeout 120"
    process = subprocess.run(
        [*command, *options.split(), "--header", "Authorization: Bearer sesame"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
