"""One agent in each of four frameworks, on the real libraries, and a server that speaks OpenAI's protocol to them.

It imports nothing of the tests, so that it can be copied beside a workflow. A framework is loaded when it is used.
"""

import json

import jalon

MODEL = "gpt-4o-mini"


class PydanticAI:
    def __init__(self, url, tools=(), *, effects=None, asks=(), instructions="Help.", name="helper", **options):
        import openai
        from pydantic_ai import Agent, Tool
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        from jalon.integrations.pydantic_ai import Durable

        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="secret-key", max_retries=0)
        self.agent = Agent(
            OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=client)),
            name=name,
            instructions=instructions,
            tools=[Tool(tool, requires_approval=tool.__name__ in asks) for tool in tools],
            capabilities=[*options.pop("capabilities", ()), Durable(effects=effects)],
            **options,
        )

    def call(self, prompt, **options):
        from jalon.integrations.pydantic_ai import run

        return run(self.agent, prompt, **options)

    async def plainly(self, prompt):
        return self.text(await self.agent.run(prompt))

    def text(self, result):
        return result.output


class OpenAIAgents:
    def __init__(self, url, tools=(), *, effects=None, asks=(), instructions="Help.", name="helper", **options):
        import agents
        import openai

        agents.set_tracing_disabled(True)
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="secret-key", max_retries=0)
        made = [
            tool
            if isinstance(tool, agents.FunctionTool)
            else agents.function_tool(tool, needs_approval=tool.__name__ in asks)
            for tool in tools
        ]
        model = agents.OpenAIChatCompletionsModel(MODEL, client)
        self.agent = agents.Agent(name, instructions=instructions, tools=made, model=model, **options)
        self._effects = effects

    def call(self, prompt, **options):
        from jalon.integrations.openai_agents import run

        return run(self.agent, prompt, effects=self._effects, **options)

    async def plainly(self, prompt):
        import agents

        return self.text(await agents.Runner.run(self.agent, prompt))

    def text(self, result):
        return result.final_output


def chat_model(url):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model=MODEL, base_url=f"{url}/v1", api_key="secret-key", max_retries=0, stream_usage=True)


def as_langchain_tools(tools):
    from langchain_core.tools import BaseTool, tool

    return [each if isinstance(each, BaseTool) else tool(each, description="A tool.") for each in tools]


class LangChain:
    def __init__(self, url, tools=(), *, effects=None, asks=(), instructions="Help.", name="helper", **options):
        from langchain.agents import create_agent
        from langchain.agents.middleware import HumanInTheLoopMiddleware

        from jalon.integrations.langchain import Durable

        middleware = [HumanInTheLoopMiddleware(dict.fromkeys(asks, True))] if asks else []
        middleware += [*options.pop("middleware", ()), Durable(effects=effects)]
        tools = as_langchain_tools(tools)
        self.agent = create_agent(
            chat_model(url), tools, system_prompt=instructions, middleware=middleware, name=name, **options
        )

    def call(self, prompt, **options):
        from jalon.integrations.langchain import run

        return run(self.agent, {"messages": prompt}, **options)

    async def plainly(self, prompt):
        return self.text(await self.agent.ainvoke({"messages": prompt}))

    def text(self, result):
        return result["messages"][-1].content


class LangGraph(LangChain):
    """Its `gate` asks with `interrupt`, and takes any answer but "yes" for a denial."""

    def __init__(self, url, tools=(), *, effects=None, asks=(), instructions="Help.", name="helper"):
        from langchain_core.messages import ToolMessage
        from langgraph.graph import END, START, MessagesState, StateGraph
        from langgraph.prebuilt import ToolNode
        from langgraph.types import Command, interrupt

        tools, model = as_langchain_tools(tools), chat_model(url)

        async def speak(state: MessagesState):
            speaker = model.bind_tools(tools) if tools else model
            return {"messages": [await speaker.ainvoke([("system", instructions), *state["messages"]])]}

        def gate(state: MessagesState):
            for call in (each for each in state["messages"][-1].tool_calls if each["name"] in asks):
                if (answer := interrupt({"tool": call["name"], "arguments": call["args"]})) != "yes":
                    return Command(goto=name, update={"messages": [ToolMessage(answer, tool_call_id=call["id"])]})
            return Command(goto="tools")

        def route(state: MessagesState):
            return END if not state["messages"][-1].tool_calls else "gate" if asks else "tools"

        self.graph = StateGraph(MessagesState).add_node(name, speak).add_node(gate).add_node(ToolNode(tools))
        self.graph.add_edge(START, name).add_conditional_edges(name, route).add_edge("tools", name)
        self._effects = {name: "none", "gate": "none", **(effects or {})}

    @property
    def agent(self):
        return self.graph.compile()

    def call(self, prompt, **options):
        from jalon.integrations.langgraph import run

        return run(self.graph, {"messages": prompt}, effects=self._effects, **options)


FRAMEWORKS = {kind.__name__: kind for kind in (PydanticAI, OpenAIAgents, LangChain, LangGraph)}


def workflow_of(agent, prompt="Refund order 17.", **options):
    @jalon.workflow
    async def flow() -> str:
        return agent.text(await agent.call(prompt, **options))

    return flow()


def in_full(request, response):
    """The body and headers that OpenAI would send for a scripted reply, with all the fields that its clients check."""
    [choice], usage = response.body["choices"], response.body["usage"]
    whole = {"id": f"reply-{request.turn}", "created": 1, "model": MODEL}
    usage = usage | {"total_tokens": sum(usage.values())}
    if not request.body.get("stream"):
        return whole | {"object": "chat.completion", "choices": [choice], "usage": usage}, {}
    message = choice["message"]
    deltas = [{"role": "assistant", "content": word} for word in (message["content"] or "").partition(" ") if word]
    deltas += [{"tool_calls": [{"index": at, **call}]} for at, call in enumerate(message.get("tool_calls", ()))]
    chunks = [{"choices": [{"index": 0, "delta": {"role": "assistant", **delta}}]} for delta in deltas]
    chunks += [{"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}]
    chunks += [{"choices": [], "usage": usage}]
    lines = [*(json.dumps(whole | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks), "[DONE]"]
    return "".join(f"data: {line}\n\n" for line in lines), {"Content-Type": "text/event-stream"}
