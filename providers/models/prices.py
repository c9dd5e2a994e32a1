"""What a call cost, where the server doesn't say. The prices are those bundled with genai-prices."""

import importlib.util
from contextlib import suppress

from msgspec.structs import replace

from jalon.providers.models.messages import Usage


def has_prices() -> bool:
    """They are in an extra, since they bring in pydantic, which would slow the start of every command."""
    return importlib.util.find_spec("genai_prices") is not None


def priced(usage: Usage, model: str, address: str) -> Usage:
    """By the prices of the service at that address, or else by those of the model's maker."""
    if usage.cost is not None or not usage.total_tokens or not has_prices():
        return usage
    import genai_prices

    for name, url in ((model, address), (model.rpartition("/")[2], None)):
        # ValueError is for counts that don't add up.
        with suppress(LookupError, ValueError):
            counted = genai_prices.Usage(
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                cache_read_tokens=usage.cache_read_tokens,
                cache_write_tokens=usage.cache_write_tokens,
            )
            return replace(usage, cost=float(genai_prices.calc_price(counted, name, provider_api_url=url).total_price))
    return usage
