package replacement

import (
	"cmp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"drover.dev/drover/api/v1alpha1"
)

// Rejection returns the problem that an error from creating a replacement stands
// for, or nil if trying again may help.
func Rejection(err error) *v1alpha1.Problem {
	switch {
	case apierrors.IsForbidden(err) && (strings.Contains(err.Error(), "exceeded quota") || strings.Contains(err.Error(), "failed quota")):
		return v1alpha1.Problemf(v1alpha1.ReasonQuotaExceeded, "%v", err)
	case apierrors.IsForbidden(err), apierrors.IsInvalid(err), apierrors.IsBadRequest(err),
		err != nil && strings.Contains(err.Error(), "denied the request"): // A webhook chooses its own status code.
		return v1alpha1.Problemf(v1alpha1.ReasonReplacementRejected, "%v", err)
	}
	return nil
}

// Alteration returns a problem if admission changed a live replacement so that
// the processes cannot be restored into it. An injector that sees the copy again may
// change what only a process that starts afresh would notice, such as variables and init containers.
func Alteration(sent, admitted *corev1.Pod) *v1alpha1.Problem {
	var changed []string
	note := func(what string, same bool) {
		if !same {
			changed = append(changed, what)
		}
	}
	a, b := &sent.Spec, &admitted.Spec
	same := equality.Semantic.DeepEqual
	byName := func(x, y corev1.Container) int { return cmp.Compare(x.Name, y.Name) }
	sorted := func(spec *corev1.PodSpec) []corev1.Container {
		return slices.SortedFunc(slices.Values(LongRunning(spec)), byName)
	}
	note("containers", slices.EqualFunc(sorted(a), sorted(b), takesProcessesOf))
	note("volumes", hasAll(b.Volumes, a.Volumes))
	note("security context", same(a.SecurityContext, b.SecurityContext))
	note("namespaces", a.HostNetwork == b.HostNetwork && a.HostPID == b.HostPID && a.HostIPC == b.HostIPC &&
		same(a.HostUsers, b.HostUsers) && same(a.ShareProcessNamespace, b.ShareProcessNamespace))
	note("runtime class", same(a.RuntimeClassName, b.RuntimeClassName))
	note("host name", a.Hostname == b.Hostname)
	note("node name", a.NodeName == b.NodeName)
	note("readiness gate", slices.Contains(b.ReadinessGates, corev1.PodReadinessGate{ConditionType: v1alpha1.ReadinessGate}))
	note("annotation "+v1alpha1.AnnotationAwaitRestore,
		sent.Annotations[v1alpha1.AnnotationAwaitRestore] == admitted.Annotations[v1alpha1.AnnotationAwaitRestore])
	if changed == nil {
		return nil
	}
	return v1alpha1.Problemf(v1alpha1.ReasonAdmissionChangedPod, "Admission changes the copy's %s", strings.Join(changed, ", "))
}

func takesProcessesOf(sent, admitted corev1.Container) bool {
	// A lower limit could kill them.
	for name, limit := range admitted.Resources.Limits {
		if had, limited := sent.Resources.Limits[name]; !limited || limit.Cmp(had) < 0 {
			return false
		}
	}
	essence := func(c corev1.Container) corev1.Container {
		return corev1.Container{Name: c.Name, Image: c.Image, SecurityContext: c.SecurityContext, TTY: c.TTY, Stdin: c.Stdin, TerminationMessagePath: c.TerminationMessagePath}
	}
	return equality.Semantic.DeepEqual(essence(sent), essence(admitted)) &&
		len(sent.VolumeMounts) == len(admitted.VolumeMounts) && hasAll(admitted.VolumeMounts, sent.VolumeMounts)
}

func hasAll[T corev1.Volume | corev1.VolumeMount](have, want []T) bool {
	return !slices.ContainsFunc(want, func(w T) bool {
		return !slices.ContainsFunc(have, func(h T) bool { return equality.Semantic.DeepEqual(h, w) })
	})
}
