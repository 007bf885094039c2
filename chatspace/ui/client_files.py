"""`gradio_client.handle_file` for pictures, with nothing written to disk and no URL fetched.

The client uploads a file, and then sends the "path" that it was given for it. Here that path is a data URL.
"""

import base64
import math
from collections.abc import Mapping
from typing import Any

import python_multipart
from fastapi import APIRouter, Request
from gradio_client.utils import is_file_obj, traverse
from python_multipart.multipart import File

from chatspace.engines import InvalidRequest, NotFound, read_picture
from chatspace.service import Service
from chatspace.threads import Lane


def without_files(inputs: list[Any]) -> list[Any]:
    """Each file as its bare path. Gradio would download one whose path is a URL."""
    return list(traverse(inputs, lambda file: file["path"], is_file_obj))


def _as_data_url(headers: Mapping[str, Any], body: bytes) -> str:
    files: list[File] = []
    try:
        parser = python_multipart.create_form_parser(
            {"Content-Type": headers.get("content-type", "")}, None, files.append, {"MAX_MEMORY_FILE_SIZE": math.inf}
        )
        parser.write(body)
        [file] = files
    except ValueError:
        raise InvalidRequest("Upload one picture, as multipart/form-data.") from None
    file.file_object.seek(0)
    data = file.file_object.read()
    try:
        return read_picture(data).url
    except InvalidRequest:  # the client shows no words for a refused upload, so /chat refuses it instead
        return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def upload_route(service: Service) -> APIRouter:
    routes, lane = APIRouter(), Lane("uploads", threads=4, per_address=1)

    @routes.post("/gradio_api/upload")
    async def upload(request: Request) -> list[str]:
        if not service.takes_pictures:
            raise NotFound("Not found.")
        return [await lane.run(service.visitor(request).address, _as_data_url, request.headers, await request.body())]

    return routes
