"""A photo service to practise on: python examples/photo_service.py

It takes an uploaded image, resizes it to 224 pixels for ResNet-18, and answers with the number of an ImageNet class and
a confidence of two digits. examples/photo_service.toml describes it to unmask.
"""

import io
import json
from http.server import BaseHTTPRequestHandler, HTTPServer

import timm
import torch
from PIL import Image
from torchvision import transforms

PORT = 8077


def server(port: int = PORT) -> HTTPServer:
    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    normalise = transforms.Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    prepare = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor(), normalise])

    class Classify(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            upload = self.rfile.read(int(self.headers["Content-Length"]))
            with torch.no_grad():
                scores = network(prepare(Image.open(io.BytesIO(upload)).convert("RGB"))[None])
            confidence, label = scores[0].softmax(0).max(0)
            reply = json.dumps({"label": int(label), "confidence": round(float(confidence), 2)}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *_: object) -> None:
            """An audit would fill the terminal."""

    return HTTPServer(("127.0.0.1", port), Classify)


if __name__ == "__main__":
    listening = server()
    print(f"Listening on http://127.0.0.1:{PORT}/", flush=True)
    listening.serve_forever()
