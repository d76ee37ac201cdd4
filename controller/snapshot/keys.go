package snapshot

import (
	"context"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/transfer/store"
)

const (
	secretName  = "drover-snapshot-key"
	secretField = "key-v1"
)

// clusterKey is that from which every snapshot's follows. It never leaves the controller.
type clusterKey []byte

// key makes one only if it is to write with it: a lost key may yet be put back.
func (k *Keeper) key(ctx context.Context, toWrite bool) (clusterKey, error) {
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: k.Namespace, Name: secretName}}
	err := k.API.Get(ctx, client.ObjectKeyFromObject(secret), secret)
	if apierrors.IsNotFound(err) && toWrite {
		secret.Immutable, secret.Data = new(true), map[string][]byte{secretField: make(clusterKey, len(store.Key{}))}
		_, _ = rand.Read(secret.Data[secretField])
		err = k.API.Create(ctx, secret)
	}
	if client.IgnoreNotFound(err) == nil && len(secret.Data[secretField]) < len(store.Key{}) {
		return nil, v1alpha1.Problemf(v1alpha1.ReasonSnapshotInvalid, "The Secret %s/%s is missing, or has no %s of 32 bytes", k.Namespace, secretName, secretField)
	}
	return secret.Data[secretField], err
}

// lineage keeps a PodSnapshot from reaching the objects of another namespace, whatever it says.
func lineage(s *v1alpha1.PodSnapshot) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q", s.Namespace, s.Spec.PodUID))
	return fmt.Sprintf("%x", sum[:16])
}

// ref binds the snapshot to its namespace and its pod.
func (c clusterKey) ref(s *v1alpha1.PodSnapshot) store.Ref {
	ref := store.Ref{Lineage: lineage(s), ID: string(s.Spec.ID)}
	purpose := fmt.Sprintf("drover snapshot %q %q %q %q", s.Namespace, s.Spec.PodName, s.Spec.PodUID, s.Spec.ID)
	key, _ := hkdf.Key(sha256.New, c, nil, purpose, len(ref.Key)) // It cannot fail for that length.
	ref.Key = store.Key(key)
	return ref
}
