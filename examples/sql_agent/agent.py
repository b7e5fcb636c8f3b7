"""An agent that answers from a SQLite database. Nothing in it is particular to Rille."""

import json
import sqlite3
from contextlib import closing

from openai import OpenAI

SYSTEM = "Answer from the table staff(name, city, team, age, salary, hired)."
QUERY = {"type": "object", "properties": {"query": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "sql", "parameters": QUERY}}]


def _sql(database: str, arguments: str) -> str:
    with closing(sqlite3.connect(f"file:{database}?mode=ro", uri=True)) as connection:
        connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # the model's query writes no other file either
        connection.set_progress_handler(lambda: True, 1_000_000)  # and it ends
        try:
            rows = connection.execute(json.loads(arguments)["query"]).fetchmany(3)
        except (sqlite3.Error, KeyError, TypeError) as error:
            return f"error: {error}"
    return "\n".join(", ".join(map(str, row)) for row in rows) or "no rows"


def agent(row: dict, base_url: str, api_key: str) -> float:
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["question"]}]
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(2):
            reply = client.chat.completions.create(model="policy", messages=messages, tools=TOOLS).choices[0].message
            if not reply.tool_calls:
                return float(reply.content.strip() == row["answer"])
            messages.append(reply)
            for call in reply.tool_calls:
                result = _sql(row["database"], call.function.arguments)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return 0.0
