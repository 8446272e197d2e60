#!/bin/sh
# Needs grpcio-tools 1.62, whose classes load in every protobuf release that we support.
cd "$(dirname "$0")/../src" && exec python -m grpc_tools.protoc -I . --python_out=. torchtwin/formats/schemas/*.proto
