"""The images of requests."""


class ImageStore:
    async def put_back(self, text: bytes) -> bytes:
        return text
