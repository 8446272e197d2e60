"""Protobuf schemas, and the classes that protoc makes of them."""
