"""The ring of `benchmarks.references`, in the frameworks' default shared-history teams."""

import asyncio
import sys

from benchmarks.contenders.harness import MODEL

ROLES = {
    "lead": "Direct the review, and give the final answer.",
    "reader": "Quote the passages of the document that bear on the question.",
    "analyst": "Say what the quoted passages imply.",
    "critic": "Find the weak points of the analysis.",
}
TURNS = 2 * len(ROLES) + 1
QUESTION = "Which obligations survive the end of this agreement?"
DOCUMENT = "word " * 20_000


def remark(turn):
    return f"Remark {turn}: " + "the " * 200


async def autogen(url):
    from autogen_agentchat.agents import AssistantAgent
    from autogen_agentchat.teams import RoundRobinGroupChat
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    client = OpenAIChatCompletionClient(model=MODEL, base_url=url, api_key="unused")
    agents = [AssistantAgent(name, client, system_message=job) for name, job in ROLES.items()]
    await RoundRobinGroupChat(agents, max_turns=TURNS).run(task=f"{QUESTION}\n\n{DOCUMENT}")


async def langgraph(url):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import END, START, MessagesState, StateGraph

    chat = ChatOpenAI(model=MODEL, base_url=url, api_key="unused", use_responses_api=False)
    graph, names = StateGraph(MessagesState), list(ROLES)
    for name, following in zip(names, [*names[1:], names[0]], strict=True):

        async def speak(state, job=ROLES[name]):
            return {"messages": [await chat.ainvoke([("system", job), *state["messages"]])]}

        def choose(state, following=following):
            return END if len(state["messages"]) > TURNS else following

        graph.add_node(name, speak)
        graph.add_conditional_edges(name, choose)
    graph.add_edge(START, names[0])
    await graph.compile().ainvoke({"messages": [("user", f"{QUESTION}\n\n{DOCUMENT}")]})


if __name__ == "__main__":
    asyncio.run({"autogen": autogen, "langgraph": langgraph}[sys.argv[1]](sys.argv[2]))
