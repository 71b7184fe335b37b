from contextlib import asynccontextmanager

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.contenders.harness import INSTRUCTIONS, MODEL, from_single_call, main


@asynccontextmanager
async def contender(url):
    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key="unused"))
    async with Agent(model, instructions=INSTRUCTIONS) as reader:

        async def call(document):
            result = await reader.run(document)
            return result.output

        yield from_single_call(call)


if __name__ == "__main__":
    main(contender)
