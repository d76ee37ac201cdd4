// Package shimv1 is the protocol between a node's agent and its shims.
package shimv1

const (
	// AgentSocket is where the Agent service is served.
	AgentSocket = "/run/drover/agent.sock"

	// AnnotationAwaitRestore repeats the API's annotation of that name, since the
	// shim links no Kubernetes package.
	AnnotationAwaitRestore = "drover.dev/await-restore"
	// AnnotationHandoff does the same.
	AnnotationHandoff = "drover.dev/handoff"
)
