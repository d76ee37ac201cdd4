package converge

import (
	"time"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
)

// What one more of each thing adds to a pause, in pauses of the self-test's program. They are fitted to the benchmark.
const (
	perProcess    = 1. / 15
	perThread     = 1. / 125
	perMapping    = 1. / 4000
	perSocket     = 1. / 320
	perDescriptor = 1. / 1500
	// coresPerContainer is how many each container's CRIU keeps busy.
	coresPerContainer = 1.2
	// realPause is that of a small pod, whose memory is not verified as the self-test's is.
	realPause = 0.85
)

// Floor is the pause of a pod that has nothing left to send, on a node with so many cores whose self-test paused for unit.
func Floor(unit time.Duration, pod checkpoint.Census, cores int) time.Duration {
	turns := max(1, coresPerContainer*float64(pod.Containers)/float64(cores))
	things := perProcess*float64(pod.Processes-pod.Containers) + perThread*float64(pod.Threads-pod.Processes) +
		perMapping*float64(pod.Mappings) + perSocket*float64(pod.Sockets) + perDescriptor*float64(pod.OtherDescriptors)
	return time.Duration(realPause * (turns + max(things, 0)) * float64(unit))
}

// These follow from the kubelet's periods, and not from the node's speed.
const (
	// startingPod is from the stored checkpoint to a parked replacement.
	startingPod = 1900 * time.Millisecond
	// relist is how long the kubelet takes to notice that a container has started or ended.
	relist = time.Second
	// movingDisks is Kubernetes's own part in a detachment and an attachment.
	movingDisks = 1300 * time.Millisecond
	// volumeReport is the mean wait for a kubelet's report of its volumes in use.
	volumeReport = 5 * time.Second
)

// Replacing is what a sequential move adds to the pause.
func Replacing(pod *corev1.PodSpec, m *v1alpha1.PodMigration) time.Duration {
	ledger := &m.Status.Ledger
	total := startingPod + time.Duration(len(pod.InitContainers))*relist
	if ledger.AwaitsOldPodsEnd() {
		total += 2 * relist
	}
	if ledger.SingleNodeVolume {
		total += movingDisks
		if herald := ledger.Herald; len(ledger.Disks) == 0 || herald.SentAt != nil && !herald.Awaited && !herald.Heard {
			total += volumeReport
		}
	}
	return total
}
