// Exports the sgemm of scipy-openblas32 under the unprefixed name that MLX looks for: see preload_blas in library.py.

extern "C" {

void scipy_cblas_sgemm(int, int, int, int, int, int, float, const float*, int, const float*, int, float, float*, int);

__attribute__((visibility("default"))) void cblas_sgemm(int order, int transpose_a, int transpose_b, int m, int n,
                                                        int k, float alpha, const float* a, int lda, const float* b,
                                                        int ldb, float beta, float* c, int ldc) {
  scipy_cblas_sgemm(order, transpose_a, transpose_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
}
}
