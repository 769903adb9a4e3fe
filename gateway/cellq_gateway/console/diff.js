export const diffOf = () => null;
