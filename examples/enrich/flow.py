"""Send each row of a file to an API that limits its callers and charges them. $ENRICH_URL is its address."""

import json
import os
import urllib.error
import urllib.request
from http import HTTPStatus

import jalon

api = jalon.Limiter("api", rate="20/s")
per_tenant = jalon.Limiter("tenant", concurrency=3, by="tenant")
# The API is on this machine, so no proxy is to come between.
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class TooManyRequests(Exception):
    """Its `retry_after` pauses the rate limiter in every process."""

    def __init__(self, retry_after: float) -> None:
        super().__init__(f"the API asks for {retry_after:g} s of quiet")
        self.retry_after = retry_after


@jalon.step(effect="none", retries=5, timeout="30s", limiter=[api, per_tenant])
def summarise(tenant: str, text: str) -> str:
    body = json.dumps({"tenant": tenant, "text": text}).encode()
    try:
        with opener.open(os.environ["ENRICH_URL"], body, timeout=20) as response:
            reply = json.load(response)
    except urllib.error.HTTPError as error:
        if error.code == HTTPStatus.TOO_MANY_REQUESTS:
            raise TooManyRequests(float(error.headers["Retry-After"])) from None
        raise
    jalon.current().spend(reply["price"])
    return str(reply["summary"])


@jalon.workflow
async def enrich(tenant: str, text: str) -> str:
    return await summarise(tenant, text)
