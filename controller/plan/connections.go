package plan

import (
	"cmp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
)

func podIPs(pod *corev1.Pod) []string {
	var ips []string
	for _, ip := range pod.Status.PodIPs {
		ips = append(ips, ip.IP)
	}
	return ips
}

// addressUnseen reports whether the cached replacement is from before its sandbox. Other nodes
// learn its addresses from the status.
func (d *decider) addressUnseen() bool {
	return len(d.status.SourceIPs) > 0 && len(d.Replacement.Status.PodIPs) == 0
}

func (d *decider) reportConnections() {
	d.status.Connections = cmp.Or(d.status.CurrentTarget().Connections, d.status.CurrentSource().Connections)
	if summary := d.status.Connections.Summary(); summary != "" {
		d.status.Message += " " + summary
	}
}

// readinessPatience is how long the old address forwards to a replacement that is not ready.
// Another controller's readiness gate, such as a load balancer's, can take minutes.
func (d *decider) readinessPatience() time.Duration {
	if slices.ContainsFunc(d.Replacement.Spec.ReadinessGates, func(gate corev1.PodReadinessGate) bool { return gate.ConditionType != v1alpha1.ReadinessGate }) {
		return max(patience, time.Duration(d.Migration.Spec.TimeoutSeconds)*time.Second)
	}
	return patience
}
