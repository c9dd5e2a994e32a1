"""Nobody acts without the token, from another site, or through another name."""

import pytest
from support.tampering import refund

ANSWER = "/api/runs/run/requests/r1/answer"
YES = {"approve": True}
OURS = {"Origin": "http://localhost:8765"}


async def is_unanswered(world):
    return len(await world.requests()) == 1


async def test_every_address_wants_the_token(world, site):
    await world.run(refund(120))
    reads = ["/", "/runs", "/runs/run", "/batches", "/schedules", "/api/runs", "/api/runs/run/events", "/nowhere"]
    acts = [ANSWER, "/api/runs", "/api/session", *(f"/api/runs/run/{act}" for act in ("stop", "cancel", "signals/s"))]
    async with site(headers={}) as client:
        wrong = [{}, {"Authorization": "Bearer "}, {"Authorization": f"Bearer {client.token}x"}]
        wrong += [{"Authorization": b"Bearer \xe9"}, {"Cookie": f"jalon-8765={client.token}"}]
        for headers in wrong:
            replies = [await client.get(path, headers=headers) for path in reads]
            replies += [await client.post(path, json=YES, headers=headers | OURS) for path in acts]
            assert {reply.status_code for reply in replies} == {401}
            assert not any("refund" in reply.text for reply in replies)
        assert (await client.get("/api/runs", params={"token": client.token})).status_code == 401
        assert (await client.get("/?token=wrong")).status_code == 401
        assert (await client.get("/static/base.css")).status_code == 200
        assert (await client.get("/static/%2e%2e%2fapi.py")).status_code == 404
    assert await is_unanswered(world)


async def test_the_link_trades_its_token_for_a_cookie_that_acts_only_from_this_site(world, site):
    await world.run(refund(120))
    async with site(headers={}) as client:
        reply = await client.get("/runs", params={"token": client.token, "q": "x"})
        assert (reply.status_code, reply.headers["location"]) == (303, "/runs?q=x")
        cookie = reply.headers["set-cookie"]
        assert "HttpOnly" in cookie and "SameSite=strict" in cookie and client.token not in cookie
        away = await client.get("http://localhost:8765//other.test/", params={"token": client.token})
        assert away.headers["location"] == "/other.test/"
        assert (await client.get("/api/runs")).status_code == 200
        for origin in (None, "null", "http://other.test", "http://localhost:8766", "http://localhost:8765.other.test"):
            refused = await client.post(ANSWER, json=YES, headers={"Origin": origin} if origin else {})
            assert refused.status_code == 403
        assert await is_unanswered(world)
        assert (await client.post(ANSWER, json=YES, headers=OURS)).status_code == 200
        assert "answered by dashboard" in (await client.get("/api/runs/run/events")).text


async def test_a_bearer_needs_no_origin_but_may_not_have_a_foreign_one(world, site):
    await world.run(refund(120))
    async with site() as client:
        assert (await client.post(ANSWER, json=YES, headers={"Origin": "http://other.test"})).status_code == 403
        assert (await client.post(ANSWER, json=YES)).status_code == 200
        assert "answered by API" in (await client.get("/api/runs/run/events")).text


@pytest.mark.parametrize(
    ("access", "known", "unknown"),
    [
        (
            {},
            ["localhost", "LOCALHOST:99999", "127.0.0.1:80", "[::1]:8765"],
            ["other.test", "localhost.other.test", ""],
        ),
        ({"hosts": {"jalon.test"}}, ["jalon.test:443"], ["a.jalon.test", "192.0.2.1", "localhost@jalon.test"]),
        ({"takes_any_address": True}, ["192.0.2.1:8765"], ["other.test"]),
    ],
)
async def test_only_known_names_are_served(site, access, known, unknown):
    async with site(**access) as client:
        statuses = [(await client.get("/api/runs", headers={"Host": host})).status_code for host in known + unknown]
    assert statuses == [200] * len(known) + [403] * len(unknown)


async def test_every_reply_has_the_content_policy(site):
    async with site() as client:
        replies = [await client.get(path) for path in ("/", "/api/runs", "/nowhere", "/static/main.js")]
        replies.append(await client.get("/", headers={"Authorization": ""}))
    for reply in replies:
        policy = reply.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        assert reply.headers["x-content-type-options"] == "nosniff"


async def test_a_large_body_is_refused_whether_or_not_it_says_its_size(world, site):
    await world.run(refund(120))
    body = b'{"approve": true, "comment": "' + b"x" * 2**20 + b'"}'

    async def in_pieces():
        yield body[:1000]
        yield body[1000:]

    async with site() as client:
        assert [(await client.post(ANSWER, content=each)).status_code for each in (body, in_pieces())] == [413, 413]
    assert await is_unanswered(world)
