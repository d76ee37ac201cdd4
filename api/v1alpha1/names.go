package v1alpha1

import (
	"crypto/sha256"
	"fmt"
	"strings"
)

// MigrationName names a PodMigration by its cause, its pod and what else tells it from
// others, so that asking for it twice makes one.
func MigrationName(cause, pod, identity string) string {
	sum := sha256.Sum256([]byte(identity))
	return fmt.Sprintf("%s-%s-%x", cause, strings.TrimRight(pod[:min(len(pod), 40)], ".-"), sum[:5])
}

const (
	// RuntimeClass is the RuntimeClass, and the containerd handler, of the Drover shim.
	RuntimeClass = "drover"

	// AnnotationAwaitRestore marks the replacement of a live migration, and names
	// that PodMigration. The shim starts nothing in such a pod until the node's
	// agent has spoken, so the annotation can delay a start and do nothing else.
	AnnotationAwaitRestore = "drover.dev/await-restore"

	// AnnotationHandoff says, as "PORT/PATH", that a pod takes part in a handoff.
	AnnotationHandoff = "drover.dev/handoff"

	// AnnotationEnable lists, with commas, kernel features that a pod wants although
	// they keep it from moving live, such as mptcp and io_uring.
	AnnotationEnable = "drover.dev/enable"

	// AnnotationEngine is Runc or Kubelet, and counts only for a pod on the stock runtime.
	AnnotationEngine = "drover.dev/engine"

	// AnnotationVerifyMemory gives each move of a pod spec.verifyMemory, if it is "true".
	AnnotationVerifyMemory = "drover.dev/verify-memory"

	// EnvPredecessor holds the old pod's IP in the replacement of a pod that
	// takes part in a handoff.
	EnvPredecessor = "DROVER_PREDECESSOR"

	// AnnotationOrigin describes the node where a moved pod's processes started.
	AnnotationOrigin = "drover.dev/origin"

	// AnnotationFinished gives a replacement the exit codes of the containers that had finished, as a JSON object.
	AnnotationFinished = "drover.dev/finished-containers"

	// AnnotationKeptHostname marks a pod whose spec.hostname was set by a live move.
	AnnotationKeptHostname = "drover.dev/kept-hostname"

	// AnnotationKeptPin marks a pod whose CalicoPin was set by a live move.
	AnnotationKeptPin = "drover.dev/kept-pin"

	// AnnotationWithheld holds the labels that a parked pod does without, as JSON.
	AnnotationWithheld = "drover.dev/withheld-labels"

	// AnnotationResize holds the lower memory limits that a replacement is to be given once it runs, as JSON.
	AnnotationResize = "drover.dev/postponed-resize"

	// AnnotationStart lets a replacement that waited for the old pod to stop
	// start its containers. They cannot restart without it.
	AnnotationStart = "drover.dev/start"

	// LabelOnEviction says what an eviction does to a pod; see EvictionPolicy.
	LabelOnEviction = "drover.dev/on-eviction"

	// AnnotationEvictionTimeout is how long an eviction waits for the pod's move, such as "5m".
	AnnotationEvictionTimeout = "drover.dev/eviction-timeout"

	// AnnotationEvictedUID marks a PodMigration that an eviction waits for.
	AnnotationEvictedUID = "drover.dev/evicted-uid"

	// AnnotationEvictionDue says until when, if there is a deadline.
	AnnotationEvictionDue = "drover.dev/eviction-due"

	// AnnotationLimitedBy names the setting from which an evacuation has its time.
	AnnotationLimitedBy = "drover.dev/limited-by"

	// AnnotationDrainConcurrency is on the PodMigrations of a NodeDrain that leaves their order to the queue.
	AnnotationDrainConcurrency = "drover.dev/drain-concurrency"

	// AnnotationCancel with the value "true" cancels a PodMigration or a NodeDrain, and leaves it as a record.
	AnnotationCancel = "drover.dev/cancel"
	// LabelUnfinished is on a PodMigration for as long as its finalizer.
	LabelUnfinished = "drover.dev/unfinished"

	// LabelNode identifies a Node in the affinity that keeps a replacement off it.
	LabelNode = "drover.dev/node"

	// LabelRuntime is "true" on a Node that has the Drover runtime. The RuntimeClass selects by it.
	// On a Namespace, "true" gives new pods that runtime, except those on which it is "false".
	LabelRuntime = "drover.dev/runtime"

	// Finalizer keeps a PodMigration until it has ended.
	Finalizer = "drover.dev/migration"

	// ReadinessGate keeps a replacement out of its Services until it has taken over.
	ReadinessGate = "drover.dev/migrated"
)

// Fields by which PodMigrations can be listed and watched.
const (
	FieldPodName    = "spec.podName"
	FieldPhase      = "status.phase"
	FieldSourceNode = "status.sourceNode"
	FieldTargetNode = "status.targetNode"
)
