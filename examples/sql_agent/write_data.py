"""Writes a made-up staff table and questions about it into a folder: python write_data.py FOLDER

warm_start.jsonl shows the tool on questions that name their column. train.jsonl and test.jsonl ask in everyday words,
which leaves the column to be found out, and about different people.
"""

import json
import random
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from agent import SYSTEM, TOOLS

FIRST = ["Ann", "Ben", "Cleo", "Dan", "Eva", "Finn", "Gus", "Hana", "Ivan", "Jo"]
FIRST += ["Kim", "Leo", "Mia", "Ned", "Omar", "Pia", "Raj", "Sue", "Tom", "Uma"]
LAST = ["Berg", "Cole", "Diaz", "Ford", "Gray", "Holt", "King", "Lee", "Moss", "Park"]
CITIES = ["Oslo", "Lima", "Cairo", "Delhi", "Paris", "Tokyo", "Quito", "Rome"]
TEAMS = ["sales", "design", "support", "legal", "finance", "research"]
PHRASINGS = {
    "city": ["Where does {} live?", "Where would I fly to visit {}?", "Which office does {} sit in?"],
    "team": ["What does {} do all day?", "Which department has {}?", "What is {}'s line of work?"],
    "age": ["How old is {}?", "How many candles were on {}'s last cake?", "How many years has {} been alive?"],
    "salary": ["How much does {} earn?", "What does {} cost us a year?", "What is on {}'s pay slip?"],
    "hired": ["When did {} join?", "Since when has {} been with us?", "In which year did {} sign the contract?"],
}


def worked_example(person: dict, column: str) -> dict:
    query = f"SELECT {column} FROM staff WHERE name = '{person['name']}'"
    call = {"type": "function", "function": {"name": "sql", "arguments": {"query": query}}}
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": f"Give the {column} of {person['name']}."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(person[column])},
        {"role": "assistant", "content": str(person[column])},
    ]
    return {"messages": messages, "tools": TOOLS}


def questions(people: list[dict], database: Path) -> list[dict]:
    return [
        {"question": phrasing.format(person["name"]), "answer": str(person[column]), "database": str(database)}
        for person in people
        for column, phrasings in PHRASINGS.items()
        for phrasing in phrasings
    ]


def main(folder: Path) -> None:
    draw = random.Random(0)
    people = [
        {
            "name": f"{first} {last}",
            "city": draw.choice(CITIES),
            "team": draw.choice(TEAMS),
            "age": draw.randint(21, 64),
            "salary": 1000 * draw.randint(30, 99),
            "hired": draw.randint(1995, 2024),
        }
        for first in FIRST
        for last in LAST
    ]
    draw.shuffle(people)
    folder.mkdir(parents=True, exist_ok=True)
    database = folder / "staff.db"
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("DROP TABLE IF EXISTS staff")
        connection.execute("CREATE TABLE staff (name, city, team, age, salary, hired)")
        connection.executemany("INSERT INTO staff VALUES (:name, :city, :team, :age, :salary, :hired)", people)
    parts = {
        "warm_start": [worked_example(person, column) for person in people[:40] for column in PHRASINGS],
        "train": questions(people[40:160], database),
        "test": draw.sample(questions(people[160:], database), 150),
    }
    for name, rows in parts.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
