"""A chat whose model can look at a calendar. Run it with `python examples/tool.py`."""

import datetime

import chatspace


def weekday(day: datetime.date) -> str:
    """Find the day of the week of a date.

    Args:
        day: The date, as YYYY-MM-DD.
    """
    return f"{day} is a {day:%A}."


app = chatspace.App(
    model="HuggingFaceTB/SmolLM2-1.7B-Instruct",
    tools=[weekday],
    examples=["What day of the week is 2030-05-17?"],
)

if __name__ == "__main__":
    app.launch()
