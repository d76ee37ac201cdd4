package replacement

import (
	"cmp"
	"encoding/json"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/cpuset"

	"drover.dev/drover/api/v1alpha1"
)

const originVersion = 1

// Origin is the node where a pod's processes started. They chose their
// instructions and system calls there, so every later node is judged against it.
type Origin struct {
	Node          string `json:"node"`
	KernelVersion string `json:"kernel"`
	CRIUVersion   string `json:"criu"`
	// CPUFeatures are separated by spaces.
	CPUFeatures    string `json:"cpu"`
	PossibleCPUs   int32  `json:"cpus,omitempty"`
	XSaveBytes     int32  `json:"xsave,omitempty"`
	SVEVectorBytes int32  `json:"sve,omitempty"`
}

type originRecord struct {
	Version int `json:"version"`
	// Pod tells the pod that was moved from a copy of its manifest.
	Pod string `json:"pod"`
	Origin
}

// OriginOf returns the origin of a pod that now runs on the given node.
func OriginOf(pod *corev1.Pod, current *v1alpha1.MigrationNode) (Origin, *v1alpha1.Problem) {
	here := Origin{
		Node:           current.Name,
		KernelVersion:  current.Status.KernelVersion,
		CRIUVersion:    current.Status.CRIUVersion,
		CPUFeatures:    strings.Join(current.Status.CPUFeatures, " "),
		PossibleCPUs:   current.Status.PossibleCPUs,
		XSaveBytes:     current.Status.XSaveBytes,
		SVEVectorBytes: current.Status.SVEVectorBytes,
	}
	text, moved := pod.Annotations[v1alpha1.AnnotationOrigin]
	if !moved || Restarts(pod) > 0 && !slices.ContainsFunc(LongRunning(&pod.Spec), func(c corev1.Container) bool { return statusOf(pod, c.Name).RestartCount == 0 }) {
		return here, nil
	}
	var record originRecord
	if err := json.Unmarshal([]byte(text), &record); err != nil || record.Version != originVersion {
		return Origin{}, v1alpha1.Problemf(v1alpha1.ReasonInvalidAnnotation,
			"The annotation %s is not JSON of version %d; without it the pod is judged by its present node", v1alpha1.AnnotationOrigin, originVersion)
	}
	if record.Pod != pod.Name {
		return here, nil
	}
	// Where the origin's are not recorded, the program is known to run with this node's.
	record.PossibleCPUs = cmp.Or(record.PossibleCPUs, here.PossibleCPUs)
	// A container that restarted started here, and this node has all that the origin had. The others know no more CPUs.
	if Restarts(pod) > 0 {
		here.PossibleCPUs = min(here.PossibleCPUs, record.PossibleCPUs)
		return here, nil
	}
	record.XSaveBytes = cmp.Or(record.XSaveBytes, here.XSaveBytes)
	if record.has("sve") {
		record.SVEVectorBytes = cmp.Or(record.SVEVectorBytes, here.SVEVectorBytes)
	}
	return record.Origin, nil
}

// OutgrownBy reports whether a program would overrun its stack on a CPU with an XSAVE area of that size. The dynamic
// linker measures the area once. With XSAVEC it saves only the registers that are in use, which are the origin's.
func (o Origin) OutgrownBy(xsaveBytes int32) bool {
	return o.XSaveBytes != 0 && xsaveBytes > o.XSaveBytes && o.has("xsave") && !o.has("xsavec")
}

// KnowsAnyOf reports whether a program can run on one of the CPUs, of which none means all. It has sized its
// per-CPU tables for the origin.
func (o Origin) KnowsAnyOf(cpus cpuset.CPUSet) bool {
	return o.PossibleCPUs == 0 || cpus.IsEmpty() || cpus.List()[0] < int(o.PossibleCPUs)
}

func (o Origin) has(feature string) bool {
	return slices.Contains(strings.Fields(o.CPUFeatures), feature)
}

// MissingFeatures returns the origin's CPU features that are not among those given.
func (o Origin) MissingFeatures(features []string) []string {
	return slices.DeleteFunc(strings.Fields(o.CPUFeatures), func(feature string) bool { return slices.Contains(features, feature) })
}

func (o Origin) record(pod *corev1.Pod) {
	text, _ := json.Marshal(originRecord{Version: originVersion, Pod: pod.Name, Origin: o}) // Strings and numbers always encode.
	pod.Annotations[v1alpha1.AnnotationOrigin] = string(text)
}
