// Package attempt has what the source and the target of a live attempt share: its ID, their view of its
// PodMigration, and the agent that hosts them.
package attempt

import (
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
)

// ID names one attempt of one PodMigration.
type ID struct {
	Name   types.NamespacedName
	UID    types.UID
	Number int32
}

// IDOf returns that of the present attempt.
func IDOf(m *v1alpha1.PodMigration) ID {
	return ID{client.ObjectKeyFromObject(m), m.UID, m.Status.Attempt}
}

// IDIn returns that of a record.
func IDIn(record journal.Record) ID {
	return ID{types.NamespacedName{Namespace: record.Pod.Namespace, Name: record.Migration}, record.Attempt.Migration, record.Attempt.Number}
}

// Role is a node's part in a migration.
type Role string

// The roles, named as their fields of the status.
const (
	Source Role = "source"
	Target Role = "target"
)
