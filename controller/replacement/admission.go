package replacement

import (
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
// the processes cannot be restored into it. That includes their limits, since a
// lower one could kill them. Where the pod runs, and its other metadata, may change.
func Alteration(sent, admitted *corev1.Pod) *v1alpha1.Problem {
	var changed []string
	note := func(what string, same bool) {
		if !same {
			changed = append(changed, what)
		}
	}
	a, b := &sent.Spec, &admitted.Spec
	same := equality.Semantic.DeepEqual
	note("init containers", slices.EqualFunc(a.InitContainers, b.InitContainers, sameContainer))
	note("containers", slices.EqualFunc(a.Containers, b.Containers, sameContainer))
	note("volumes", same(a.Volumes, b.Volumes))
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

func sameContainer(a, b corev1.Container) bool {
	b.ImagePullPolicy = a.ImagePullPolicy
	return equality.Semantic.DeepEqual(a, b)
}
