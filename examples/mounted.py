"""The chat at /chat of a FastAPI site, and its API at /chat/v1. Run it with `python examples/mounted.py`."""

import uvicorn
from fastapi import FastAPI
from fastapi.responses import HTMLResponse

import chatspace

site = FastAPI()


@site.get("/", response_class=HTMLResponse)
def home() -> str:
    return '<h1>My site</h1><a href="/chat/">Chat with our model</a>'


chatspace.App(title="Help desk").mount(site, "/chat")

if __name__ == "__main__":
    uvicorn.run(site, port=8000)
