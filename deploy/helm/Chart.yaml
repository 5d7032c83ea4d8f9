apiVersion: v2
name: baton
description: An LLM serving cluster with disaggregated prefill and decode
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
